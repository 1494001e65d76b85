"""Runs one short request through a model, and each stage again in float32. Prints a line of JSON for each stage.

python -m benchmarks.precision FOLDER
python -m benchmarks.precision FOLDER/YuE2-3B --set vae.model=FOLDER/YuE2-Vae
"""

import argparse
import gc
import json
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import msgspec
import torch

from benchmarks.precision.autoregressive import run_frames
from benchmarks.precision.batch import run_batches
from benchmarks.precision.inputs import first_payloads, thinker_output
from benchmarks.precision.loading import build, eager
from benchmarks.precision.recording import Recording, compare
from omni_serve.engines.ar.network import FrameNetwork
from omni_serve.pipeline.config import CachedStage, Stage, TextStage
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext
from omni_serve.serving.deployment import deploy

Report = dict[str, Any]


def measure(folder: str, overrides: Sequence[str] = (), max_bytes: float = 20 * 2**30) -> Iterator[Report]:
    (deployment,) = deploy([folder], overrides=overrides)
    stages = deployment.config.stages
    payloads = first_payloads(deployment)
    for stage in stages:
        began = time.monotonic()
        report: Report = {"stage": stage.name}
        if not payloads:
            report["not_compared"] = "the stage before it gave no output"
        elif isinstance(stage, TextStage):
            report["not_compared"] = "it runs in vLLM's own engine; later stages get a made-up reply"
            payloads = thinker_output(stage.network, Path(str(stage.model)), payloads[0])
        elif stage.dtype == "float32" and stage is stages[-1]:
            report["not_compared"] = "it runs in float32"
        else:
            network_class = resolve_name(deployment.networks[stage.name])
            with eager(), torch.no_grad():
                payloads = _measure_stage(network_class, _context(stage), payloads, max_bytes, report)
        yield report | {"seconds": round(time.monotonic() - began, 1)}


def _context(stage: Stage) -> StageContext:
    sizes: dict[str, Any] = {"dtype": stage.dtype or "bfloat16", "max_concurrency": 2}
    if isinstance(stage, CachedStage):
        sizes["kv_cache_tokens"] = stage.max_context
    return StageContext.of(msgspec.structs.replace(stage, **sizes))


def _measure_stage(
    network_class: Any, context: StageContext, payloads: list[Payload], max_bytes: float, report: Report
) -> list[Payload]:
    """Fills in the report, and returns the next stage's input. That is float32's if the default precision fails."""

    def run(dtype: str, recording: Recording) -> list[Payload]:
        gc.collect()
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        network, placed = build(network_class, replace(context, dtype=dtype), max_bytes)
        report.setdefault("ran", []).append(f"{dtype} on {placed.device}")
        if isinstance(network, FrameNetwork):
            return run_frames(network, placed, payloads, recording)
        return run_batches(network, payloads, recording)

    def note_failure() -> None:
        traceback.print_exc()
        report.setdefault("failed", repr(sys.exception())[:300])

    default = Recording()
    outputs = []
    try:
        outputs = run(context.dtype, default)
    except Exception:  # The other stages' results are still wanted.
        note_failure()
    if context.dtype == "float32":
        report["not_compared"] = "it runs in float32"
        return outputs
    try:
        if "failed" in report:
            return run("float32", Recording())
        reference = Recording(leader=default)
        run("float32", reference)
        report |= compare(default, reference)
    except Exception:
        note_failure()
    return outputs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--set", action="append", default=[], metavar="STAGE.KEY=VALUE", help="as for `serve`")
    parser.add_argument("--max-gib", type=float, default=20, help="a larger network is kept in the host's memory")
    options = parser.parse_args()
    # TF32 would give float32 only float16's precision.
    os.environ["TRITON_F32_DEFAULT"] = "ieee"
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    has_failed = False
    for result in measure(options.folder, options.set, options.max_gib * 2**30):
        has_failed |= "failed" in result
        print(json.dumps(result), flush=True)
    sys.exit(has_failed)
