import json
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.processes import run_python
from tuning_samples import ENTRY, VERSION_1, entry, problem

import cublaslt_py as lt
from cublaslt_py._tuning import results

GOOD = VERSION_1.read_text()
DAMAGED = {
    "truncated": (GOOD[: len(GOOD) // 2], "cut short"),
    "empty": ("", "empty"),
    "not JSON": ("m,n,k\n1,2,3\n", "not JSON"),
    "deeply nested": ("[" * 100_000, "not JSON"),
    "other JSON": ('{"hidden_size": 4096}', "some other JSON"),
    "newer": (GOOD.replace('"version": 1', '"version": 2'), "newer"),
    "lost field": (GOOD.replace('"m": 300,', ""), "entry 1 lacks the field 'm'"),
    "extra field": (GOOD.replace('"m": 300,', '"m": 300, "x": 1,'), "entry 1 has a field 'x'"),
    "wrong type": (GOOD.replace('"id": 66', '"id": "66"'), "entry 1's algo's id is '66'"),
    "huge number": (GOOD.replace('"id": 66', f'"id": {2**70}'), "whole number"),
    "no time": (GOOD.replace('"microseconds": 20.0', '"microseconds": NaN'), "positive time"),
}

WRITER = """
import os, signal, sys
from pathlib import Path
from tuning_samples import entry, results

path, writer = Path(sys.argv[1]), int(sys.argv[2])
for index in range(1, 6):
    if (writer, index) == (0, 4):
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    results.merge(path, [entry(m=10 * writer + index)])
"""
REWRITER = """
import sys
from pathlib import Path

package, old, new = sys.argv[1:]
sys.meta_path = [x for x in sys.meta_path if "editable" not in x.__module__]  # they come first
sys.path.insert(0, package)
from cublaslt_py._tuning import results

print(results.merge(Path(new), results.read(Path(old)))[0].algo.gained)
"""


def test_a_version_1_file_still_names_the_same_problem_and_algorithm():
    first, second = results.read(VERSION_1)
    assert (first.card, first.cublas, first.m) == ("NVIDIA H100 80GB HBM3", 130100, 300)
    assert first.problem == problem().key("M")
    assert (first.algo.id, first.algo.tile, first.algo.cluster) == (66, "64x160", "2x1x1")
    assert first.gain == 1.2
    fp8 = problem(m=32, dtype="fp8", scales="channel", bias=True, epilogue="gelu")
    assert second.problem == fp8.key("M")


def test_a_key_names_the_kind_of_zero_point():
    layer = {"weight_dtype": "uint4", "scales": "1x64"}
    stem = "Mx4096x4096 a=bfloat16 b=uint4 out=bfloat16 scale_b=bfloat16/1x64"
    keys = [problem(**layer, zero_points=kind).key("M") for kind in (None, "number", "uint8")]
    assert keys == [stem, f"{stem} zero_b=integer", f"{stem} zero_b=uint8/1x64"]


def test_saving_writes_version_1(tmp_path):
    results.merge(tmp_path / "new" / "tuning.json", results.read(VERSION_1))
    assert (tmp_path / "new" / "tuning.json").read_text() == GOOD


def test_version_1_does_not_change_when_algo_gains_a_field(tmp_path):
    copy = shutil.copytree(Path(lt.__file__).parent, tmp_path / "cublaslt_py")
    algo, last = copy / "_model" / "algo.py", "    workspace_bytes:"
    algo.write_text(algo.read_text().replace(last, f"    gained: int = 3\n{last}"))
    done = run_python("-c", REWRITER, tmp_path, VERSION_1, tmp_path / "again.json")
    assert (done.returncode, done.stdout) == (0, "3\n"), done.stderr
    assert (tmp_path / "again.json").read_text() == GOOD


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_editor_reads_the_same(tmp_path, encoding):
    (tmp_path / "tuning.json").write_text(GOOD, encoding, newline="\r\n")
    assert results.read(tmp_path / "tuning.json") == results.read(VERSION_1)


def test_saving_keeps_foreign_entries_and_replaces_its_own(tmp_path):
    path, foreign = tmp_path / "tuning.json", [entry(card="NVIDIA L4"), entry(cublas=120900)]
    results.merge(path, [ENTRY, *foreign])
    results.merge(path, [entry(microseconds=19.0)])
    assert set(results.read(path)) == {entry(microseconds=19.0), *foreign}


def test_saving_keeps_a_link_and_the_permissions(tmp_path):
    path, link = tmp_path / "tuning.json", tmp_path / "link.json"
    results.merge(path, [])
    path.chmod(0o640)
    link.symlink_to(path)
    results.merge(link, [ENTRY])
    assert link.is_symlink()
    assert results.read(path) == [ENTRY]
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize(("text", "cause"), DAMAGED.values(), ids=DAMAGED)
def test_a_damaged_file_is_named_with_its_cause_and_never_overwritten(tmp_path, text, cause):
    path = tmp_path / "damaged.json"
    path.write_text(text)
    for use in (lt.load_tuning, lambda path: lt.autotune(path).__enter__()):
        with pytest.raises(lt.TuningFileError, match=f"damaged.json.*{cause}"):
            use(path)
    assert path.read_text() == text


def test_a_missing_file_says_how_to_make_one(tmp_path):
    with pytest.raises(lt.TuningFileError, match=r"does not exist.*cublaslt-py tune --out"):
        lt.load_tuning(tmp_path / "tuning.json")


def test_a_directory_is_refused(tmp_path):
    with pytest.raises(lt.TuningFileError, match="Is a directory"):
        lt.load_tuning(tmp_path)


def test_a_file_over_64_mb_is_refused(tmp_path):
    with (tmp_path / "huge.json").open("w") as file:
        file.truncate(2**34)
    with pytest.raises(lt.TuningFileError, match="64 MB"):
        lt.load_tuning(tmp_path / "huge.json")


def test_saving_never_makes_a_file_too_large_to_read(tmp_path, monkeypatch):
    path = tmp_path / "tuning.json"
    path.write_text(GOOD)
    monkeypatch.setattr(results, "MAX_BYTES", len(GOOD))
    with pytest.raises(lt.TuningFileError, match="would pass"):
        results.merge(path, [entry(m=1)])
    assert path.read_text() == GOOD


def test_eight_writers_lose_nothing_though_one_is_killed_while_saving(tmp_path):
    path = tmp_path / "tuning.json"

    def write(writer):
        return run_python("-c", WRITER, path, str(writer), cwd=Path(__file__).parent).returncode

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(write, range(8))) == [-signal.SIGKILL] + [0] * 7
    finished = {10 * writer + index for writer in range(8) for index in range(1, 6)} - {4, 5}
    assert {item["m"] for item in json.loads(path.read_text())["entries"]} == finished
