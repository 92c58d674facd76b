"""A provider for tests. Its launch has tensor maps, a cluster and 64 KiB of shared memory."""

from pathlib import Path

from cublaslt_py import Algo, ArgumentError
from cublaslt_py._kernels.launch import Launch
from cublaslt_py._model.dtypes import FLOAT32
from cublaslt_py._model.problem import GATES
from cublaslt_py._model.steps import ProviderStep
from cublaslt_py._model.strided import ceil_div
from cublaslt_py._providers.provider import Provider

COLUMNS, DEPTH = 256, 64  # of out and of K, for one thread block
ALGO = Algo("staged")


class Staged(ProviderStep):
    pass


def can_run(problem, card):
    return (
        card.is_hopper
        and problem.a.dtype is FLOAT32
        and not (problem.a.batch or any(problem.block_scales) or problem.epilogue in GATES)
        and problem.k <= 2 * DEPTH
        and all(x.strides[-1] == 1 and x.row_alignment >= 16 for x in (problem.a, problem.b))
    )


def add_steps(problem, card, recipe):
    recipe.steps.append(Staged("K is short", problem.a, problem.b, problem.out, problem.terms))


class Table:
    def __init__(self, step, problem, card):
        self.step = step

    def suggestions(self):
        yield ALGO

    def algorithms(self, deadline):
        return [ALGO]

    def cycles(self, algo):
        return None

    def launch(self, algo):
        if algo != ALGO:
            raise ArgumentError("it has no settings")
        step, launch = self.step, Launch(Path(__file__).with_name("staged.cu"), architecture="a")
        launch.add_tensor_map("a", step.a, box=(1, DEPTH), swizzle=0)
        launch.add_tensor_map("b", step.b, box=(COLUMNS, DEPTH), swizzle=0)
        launch.add_formula(step.terms, step.out)
        launch.compute_for(None, step.out.dtype)
        launch.parameters |= {"COLUMNS": COLUMNS, "DEPTH": DEPTH}
        launch.cluster, launch.shared_bytes = 2, 4 * (COLUMNS + 1) * DEPTH + 4 * COLUMNS + 8
        launch.grid = (2, ceil_div(step.b.rows, COLUMNS), step.a.rows)
        launch.block = (COLUMNS, 1, 1)
        return algo, launch


PROVIDER = Provider("staged", add_steps, Table, can_run, needs="float32 and a short K")
