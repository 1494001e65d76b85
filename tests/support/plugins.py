"""Makes the tests' model families visible, through their entry points, to processes with `folder` on their path."""

from omni_serve.models.family import ModelFamily

SEEDED = ModelFamily(
    "seeded", "", {"thinker": "tests.support.seeded:SeededThinker"}, lambda source: None, lambda source: source.folder
)


def install(folder):
    metadata = folder / "test_families-1.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: test-families\nVersion: 1\n")
    entries = [f"{name} = tests.support.{name}:FAMILY" for name in ("tap", "puppet")]
    entries += [f"{name} = tests.support.scripted:{name.upper()}" for name in ("scribe", "parrot")]
    entries.append(f"seeded = {__name__}:SEEDED")
    (metadata / "entry_points.txt").write_text("\n".join(["[omni_serve.models]", *entries, ""]))
