import pytest

from lamina.loading import open_checkpoint
from tiny import write_tiny


def write_parts(folder, **options):
    folder.mkdir(exist_ok=True)
    write_tiny(folder / "m.gguf", split=3, **options)
    return sorted(folder.glob("m-*.gguf"))


@pytest.mark.parametrize("given", [0, 1, 2, "folder"])
def test_any_part_opens_the_whole_model(tmp_path, given):
    whole, parts = open_checkpoint(write_tiny(tmp_path / "whole.gguf")), write_parts(tmp_path / "parts")
    split = open_checkpoint(tmp_path / "parts" if given == "folder" else parts[given])
    assert split.files == parts
    assert split.metadata.items() >= whole.metadata.items()
    assert list(split.tensors) == list(whole.tensors)
    for name, tensor in whole.tensors.items():
        assert split.tensors[name].read().tobytes() == tensor.read().tobytes()


def test_missing_part(tmp_path, refused):
    parts = write_parts(tmp_path)
    parts[1].unlink()
    with refused("part 2 of 3 is missing", parts[1].name):
        open_checkpoint(parts[0])


def test_part_in_the_wrong_place(tmp_path, refused):
    parts = write_parts(tmp_path)
    parts[1].write_bytes(parts[2].read_bytes())
    with refused(parts[1], "mismatched", "split.no is 2, not 1"):
        open_checkpoint(parts[0])


def test_part_of_another_model(tmp_path, refused):
    parts = write_parts(tmp_path)
    write_parts(tmp_path / "other", layers=3)[2].replace(parts[2])
    with refused(parts[2], "mismatched", "split.tensors.count"):
        open_checkpoint(parts[0])


@pytest.mark.parametrize(
    ("name", "cause"), [("m.gguf", "one of 3 parts"), ("m-00001-of-00002.gguf", "its name disagrees")]
)
def test_renamed_part(tmp_path, refused, name, cause):
    path = write_parts(tmp_path)[0].rename(tmp_path / name)
    with refused(path, cause):
        open_checkpoint(path)
