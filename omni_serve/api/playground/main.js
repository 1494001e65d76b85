// Asks the server what it can do, and shows only that.

import { $, guarded } from "./page.js";
import { call } from "./server.js";
import { setUpSpeak } from "./speak.js";

async function connect() {
  let model;
  try {
    [model] = (await (await call("v1/models")).json()).data;
  } catch (error) {
    if (error.status !== 401) throw error;
    $("key-form").hidden = false;
    if ($("key").value) throw new Error("The server does not accept that key.");
    return;
  }
  $("key-form").hidden = true;
  $("model").textContent = model.id;
  await setUpSpeak(model.capabilities.speech);
  $("speak").hidden = $("command").hidden = false;
}

$("key-form").onsubmit = guarded(connect);
guarded(connect)();
