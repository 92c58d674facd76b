"""cublaslt-py tune"""

import sys
from argparse import Namespace

from .._errors import ArgumentError, Error, TuningFileError
from .._tuning import results
from .._tuning.tuner import tune
from .problems import plan_of, problem_of
from .selection import check_device, select_cases
from .terminal import INTERRUPTED, printable, progress_bar


def run(options: Namespace) -> int:
    cases = select_cases(options)
    for case in cases:  # a mistake in the last problem should not wait for the first to be tuned
        try:
            problem_of(case, options.device)
        except ArgumentError as error:
            raise ArgumentError(f"{case}: {error}") from None
    if options.dry_run:
        print(*map(printable, cases), sep="\n")
        print(f"{len(cases)} to tune, in about {len(cases) * options.seconds:g} s.")
        return 0

    if options.out.exists():
        results.read(options.out)  # a damaged file is worth hearing of, GPU or no GPU
    check_device(options.device)
    done = {finding.key for finding in results.merge(options.out, [])}
    failures = 0
    try:
        with progress_bar() as progress:
            for case in progress.track(cases, description="Tuning"):
                try:
                    plan = plan_of(case, options.device)
                    outcome = "already tuned"
                    if results.key_of(plan.problem) not in done:
                        finding = tune(plan, options.seconds)
                        done = {stored.key for stored in results.merge(options.out, [finding])}
                        outcome = _summary(finding)
                except TuningFileError:
                    raise
                except Error as error:
                    failures += 1
                    outcome = f"failed: {error}"
                print(printable(f"{case}: {outcome}"), flush=True)
    except KeyboardInterrupt:
        print(f"Stopped. {options.out} has the finished work; run again to go on.", file=sys.stderr)
        return INTERRUPTED
    print(f"Use the results with CUBLASLT_PY_TUNING={options.out} or lt.load_tuning.")
    return 1 if failures else 0


def _summary(finding: results.Finding) -> str:
    won = f"{finding.gain:.2f}x the default's speed, with {finding.algo}"
    outcome = "and the default stays" if finding.algo == finding.default else won
    return f"{finding.microseconds:.1f} us, {outcome}"
