"""Plans each call of the released tuning file. As a script, it does so on the stand-in GPU."""

import json
import sys
from pathlib import Path

from released_calls import CALLS, arguments

import cublaslt_py as lt

STORED = json.loads((Path(__file__).parent / "data" / "tuning.json").read_text())


def written_for(card, cublas, path):
    entries = [{**entry, "card": card, "cublas": cublas} for entry in STORED["entries"]]
    path.write_text(json.dumps({**STORED, "entries": entries}))
    return path


def assert_used():
    entries, winners = {(x["problem"], x["m"]): x for x in STORED["entries"]}, set()
    for call in CALLS:
        plan = lt.plan(**arguments(call))
        problem = plan.problem.simplified()
        entry = entries.pop((problem.key("M"), problem.m))
        if entry["algo"] != entry["default"]:
            assert plan.algo == lt.Algo(**entry["algo"]), entry
            winners.add((entry["default"]["provider"], plan.algo.provider))
    assert not entries
    assert winners == {("cublaslt", "cublaslt"), ("decode", "decode"), ("decode", "cublaslt")}


if __name__ == "__main__":
    path = written_for("Stand-in", 120900, Path(sys.argv[1]))
    before = path.read_text()
    with lt.autotune(path):  # load_tuning would ask NVML, which has no stand-in
        assert_used()
    assert path.read_text() == before, "a problem was tuned again"
