"""Sets the scene for measuring clones, and large prompts under load.

python -m benchmarks.clones PORT store      stores the voice "ryan", from a 10 s clip and its transcript
python -m benchmarks.clones PORT intrude N  sends a new 30 s clip, or a long prompt, twice a second for N seconds
"""

import sys
import time

import httpx

from tests.oracle.cases import TEXT, Clip


def intrude(http: httpx.Client, seconds: float) -> None:
    clones = http.get("/v1/models").json()["data"][0]["capabilities"]["speech"]["voice_types"]
    for number in range(round(2 * seconds)):
        body = {"input": TEXT, "response_format": "pcm", "max_new_tokens": 10}
        if clones:
            body |= {"ref_audio": Clip(30 - number / 100).data_url(), "ref_text": TEXT * 10}
        else:
            body |= {"instructions": f"{number} " + "9" * 4000}  # A digit is a token.
        began = time.monotonic()
        http.post("/v1/audio/speech", json=body).raise_for_status()
        time.sleep(max(0, began + 0.5 - time.monotonic()))


if __name__ == "__main__":
    with httpx.Client(base_url=f"http://127.0.0.1:{sys.argv[1]}", timeout=60) as client:
        if sys.argv[2] == "store":
            form = {"data": {"name": "ryan", "ref_text": TEXT * 3}, "files": {"audio_sample": Clip(10).wav()}}
            client.post("/v1/audio/voices", **form).raise_for_status()
        else:
            intrude(client, float(sys.argv[3]))
