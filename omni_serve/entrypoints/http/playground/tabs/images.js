// The Images tab.

import { call, callForJson, readBlob, readEvents } from "../lib/api.js";
import { catalog, waitingFor } from "../lib/catalog.js";
import { $, announce, newId, setText } from "../lib/dom.js";
import { keepDrafts, offer, readForm, setValue, showOnly, writeForm } from "../lib/forms.js";
import { BROKE_OFF, checkForm, guarded, Problem } from "../lib/problems.js";
import { Attachments } from "../parts/attachments.js";
import { Gallery } from "../parts/gallery.js";

const SIZES = ["512x512", "768x768", "1024x1024", "1328x1328", "1216x832", "832x1216", "1664x928", "928x1664"];
const VIDEO_SIZES = ["832x480", "480x832", "768x768", "1280x720", "720x1280", "1344x768", "768x1344", "1920x1080"];
const PREVIEWS = 3;
const PROGRESS_POLL_MS = 300;

const form = $("images-form");
const sources = new Attachments($("images-sources"), "image-sources");
const gallery = new Gallery({ reuse, edit });
let running = null;

export const suits = ({ image, video }) => image || video;

export async function setUp() {
  $("images-prompt").value = "A lighthouse on a cliff at dawn, in watercolour";
  keepDrafts(form);
  form.onsubmit = guarded(form, draw);
  form.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  };
  $("images-stop").onclick = () => running.abort();
  sources.takeFiles("images", form, $("images-prompt"));
  await Promise.all([gallery.restore(), sources.restore()]);
}

export function configure({ image: still, video }) {
  const image = still ?? video;
  const fits = (size) => {
    const [width, height] = size.split("x").map(Number);
    const sidesFit = [width, height].every((side) => side <= image.max_side && side % image.size_multiple === 0);
    return sidesFit && width * height <= image.max_pixels;
  };
  const sizes = (still ? SIZES : VIDEO_SIZES).filter(fits);
  offer($("images-size"), [["", "Default"], ...sizes.map((size) => [size, size.replace("x", " × ")])]);
  setText($("images-attach-label"), video ? "Add a first frame" : "Add a picture to edit");
  sources.limit = image.max_sources;
  showOnly(form, {
    ...Object.fromEntries(image.fields.map((name) => [name, true])),
    edits: image.max_sources > 0,
    editor: findEditor(),
    n: still,
    seconds: video,
  });
}

/** The chosen model if it edits, or else the first that does. */
function findEditor() {
  return [catalog.model, ...catalog.models].find(({ capabilities }) => capabilities.image?.max_sources > 0);
}

function edit({ src }) {
  catalog.choose(findEditor().id);
  sources.set([src]);
  $("images-prompt").focus();
  $("images-prompt").select();
}

function reuse({ model, values, seed, sources: pictures }) {
  if (catalog.models.some(({ id }) => id === model)) catalog.choose(model);
  writeForm(form, { ...values, seed });
  setValue($("images-n"), 1);
  sources.set(pictures);
  $("images-prompt").focus();
}

async function draw() {
  if (running) return;
  checkForm(form);
  const { id: model, capabilities: { image, video } } = catalog.model;
  const pictures = (image ?? video).max_sources ? sources.pictures : [];
  if (image && !image.generates && !pictures.length) throw new Problem("Add a picture to edit.", { field: "image" });
  if (pictures.length > sources.limit) {
    throw new Problem(`Remove a picture: this model takes ${sources.limit} at once.`, { field: "image" });
  }
  const values = readForm(form);
  const cards = gallery.begin(values.n ?? 1, { model, values, sources: pictures });
  const id = newId();
  setRunning(new AbortController());
  const { signal } = running;
  followProgress(id, signal);
  try {
    await (video ? makeVideo : makePictures)({ ...values, model }, pictures, cards, {
      headers: { "X-Request-Id": id },
      signal,
    });
    announce("It is ready.");
  } finally {
    for (const card of cards.filter((card) => !card.isFinished)) gallery.remove(card);
    running.abort();
    setRunning(null);
  }
}

async function makePictures(fields, pictures, cards, options) {
  const json = { ...fields, stream: true, partial_images: PREVIEWS };
  if (pictures.length) json.images = pictures.map((url) => ({ image_url: url }));
  const path = pictures.length ? "v1/images/edits" : "v1/images/generations";
  for await (const event of readEvents(await call(path, { json, ...options }))) {
    const src = `data:image/png;base64,${event.b64_json}`;
    if (event.type.endsWith(".completed")) {
      await gallery.finish(cards[event.index], { src, size: event.size, seed: event.seed });
    } else cards[event.index].showPreview(src);
  }
  if (!cards.every((card) => card.isFinished)) throw new Problem(BROKE_OFF);
}

async function makeVideo(fields, [firstFrame], [card], options) {
  const reply = await call("v1/videos/sync", { json: { ...fields, input_reference: firstFrame }, ...options });
  await gallery.finish(card, { video: await readBlob(reply), seed: reply.headers.get("X-Seed") });
}

async function followProgress(id, signal) {
  $("images-progress").removeAttribute("value");
  setText($("images-state"), waitingFor() ?? "Waiting for its turn…");
  while (true) {
    await new Promise((resolve) => setTimeout(resolve, PROGRESS_POLL_MS));
    const { progress } = await callForJson(`v1/requests/${id}`, { signal }).catch(() => ({}));
    if (signal.aborted) return;
    if (!progress) continue;
    Object.assign($("images-progress"), { max: progress.total, value: progress.done });
    setText($("images-state"), `Step ${progress.done} of ${progress.total}`);
  }
}

function setRunning(controller) {
  running = controller;
  if (!running && document.activeElement === $("images-stop")) $("images-go").focus();
  $("images-go").ariaDisabled = Boolean(running);
  $("images-stop").hidden = !running;
  $("images-running").hidden = !running;
}
