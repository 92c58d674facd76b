"""The installed library's public interface, as plain data."""

import argparse
import dataclasses
import inspect
from unittest import mock

import numpy as np

import cublaslt_py as lt
from cublaslt_py._cli import main


def _parameters(function):
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def _members(value):
    return [name for name in dir(value) if not name.startswith("_")]


def signatures(module):
    """Users make no Plan or Tensor, so their constructors are private."""
    public = {name: getattr(module, name) for name in module.__all__}
    return {
        name: _parameters(value)
        for name, value in public.items()
        if inspect.isfunction(value) or name in ("Algo", "Linear")
    }


def names():
    """For each thing, the names that it offers."""
    ones = np.ones((2, 2), "f")
    plan, error = lt.plan(ones, ones), lt.CudaError("message", 2, "name")
    classes = [x for x in map(vars(lt).get, lt.__all__) if inspect.isclass(x)]
    return {
        "cublaslt_py": lt.__all__,
        "a plan": _members(plan),
        "a step": _members(plan.steps[0]),
        "a tensor": [*_members(lt.view(ones, "int8")), "__dlpack__", "__dlpack_device__"],
        "a status error": list(vars(error)),
        "Algo's compared fields": [x.name for x in dataclasses.fields(lt.Algo) if x.compare],
        "info()": list(lt.info()),
        "stats()": list(lt.stats()),
        **{
            f"{kind.__name__}'s bases": [x.__name__ for x in kind.__mro__ if x.__name__[0] != "_"]
            for kind in classes
        },
    }


def flags():
    """For each subcommand's flag: how many values it takes, its default, and its choices."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        main([])
    [subcommands] = parse.call_args.args[0]._subparsers._group_actions
    return {
        f"{name} {flag}": [x.nargs, x.required, x.default, list(x.choices or ())]
        for name, parser in subcommands.choices.items()
        for x in parser._actions
        for flag in x.option_strings
    }


def schemas(torch):
    operators = (getattr(torch.ops.cublaslt_py, name) for name in ("linear", "quantize"))
    return {str(operator): str(operator.default._schema) for operator in operators}
