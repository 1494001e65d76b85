"""The tensors of one run of a stage, and how they differ from another run's."""

from collections import defaultdict

import torch


class Recording:
    def __init__(self, leader: "Recording | None" = None) -> None:
        """With a `leader`, this run is teacher-forced by that earlier one."""
        self.leader = leader
        self.outputs: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._choices: dict[str, list[torch.Tensor]] = defaultdict(list)

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self.outputs[name].append(tensor.to("cpu", copy=True))

    def follow(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """What the leader had at this point of its run, on the tensor's device and in its dtype."""
        choices = self._choices[name]
        choices.append(tensor.to("cpu", copy=True))
        return tensor if self.leader is None else self.leader._choices[name][len(choices) - 1].to(tensor, copy=True)


def compare(run: Recording, reference: Recording) -> dict[str, dict[str, float | str]]:
    """The signal-to-noise ratio of continuous outputs, and for codes the share that are equal."""
    report: dict[str, dict[str, float | str]] = defaultdict(dict)
    for name, expected in reference.outputs.items():
        exact = torch.cat([tensor.flatten() for tensor in expected])
        actual = torch.cat([tensor.flatten() for tensor in run.outputs[name][: len(expected)]])
        if actual.shape != exact.shape:
            raise ValueError(f"{name} has {len(actual)} numbers, and {len(exact)} in float32")
        if not len(exact):
            continue
        if exact.dtype in (torch.int64, torch.int32, torch.bool):
            report["equal_share"][name] = round((actual == exact).double().mean().item(), 3)
        else:
            report["snr_db"][name] = _signal_to_noise(actual.double(), exact.double())
    return dict(report)


def _signal_to_noise(actual: torch.Tensor, exact: torch.Tensor) -> float | str:
    is_kept = ~(actual.isneginf() | exact.isneginf())  # Logits that a sampler has ruled out.
    actual = actual[is_kept]
    exact = exact[is_kept]
    if not (actual.isfinite().all() and exact.isfinite().all()):
        return "not finite"
    if not exact.any():
        return "no signal"
    if actual.equal(exact):
        return "identical"
    return round(20 * (exact.norm() / (actual - exact).norm()).log10().item(), 1)
