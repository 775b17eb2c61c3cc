"""A program written against a release keeps working: all that it offered is still offered."""

from pathlib import Path

import pytest

from tests.promises import surface

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())


@pytest.fixture(scope="module")
def pool(tmp_path_factory, model_folder):
    with surface.serving(tmp_path_factory.mktemp("surface"), model_folder()) as pool:
        yield pool


@pytest.mark.parametrize("part", surface.PARTS)
def test_nothing_that_a_release_offered_is_gone(pool, part):
    offered = set(surface.PARTS[part](pool))
    for release in RELEASES:
        promised = (release / "surface" / f"{part}.txt").read_text().splitlines()
        assert promised
        assert [fact for fact in promised if fact not in offered] == [], release.name
