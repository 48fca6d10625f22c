"""Scores a model on ten small jobs: ``python -m benchmarks.jobs --model local``.

The model may edit a scratch project and run its build script, and the judges run the code that it wrote.
The scratch path differs from run to run, which can change a very small model's score.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import anvil
from benchmarks.jobs.cases import JOBS
from benchmarks.jobs.trial import Trial, attempt, open_runtime


def show_transcript(trial: Trial) -> None:
    for event in trial.events:
        match event:
            case anvil.CallQueued(tool=tool, arguments=arguments):
                print(f"    call    {tool} {arguments!r:.300}")
            case anvil.CallFinished(text=text):
                print(f"    result  {text!r:.300}")
            case anvil.PromptFinished(result=result):
                print(f"    answer  {result.text!r:.300}")


def main() -> None:
    names = [job.name for job in JOBS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="JOB")
    parser.add_argument("--timeout-secs", type=float, default=180, help="for each job")
    parser.add_argument("--transcripts", action="store_true", help="show each call, result and answer")
    options = parser.parse_args()
    trials = []
    with tempfile.TemporaryDirectory() as scratch, open_runtime(options.model) as runtime:
        with runtime.new_session(scratch) as session:  # No job pays for a download or a server's start.
            session.run("Say hello.")
        for job in (job for job in JOBS if job.name in options.only):
            # The path is in the system prompt. With one path for all jobs, a prompt cache hits.
            trials.append(trial := attempt(runtime, job, Path(scratch, "project"), options.timeout_secs))
            verdict = f"FAIL: {trial.fault}" if trial.fault else "pass"
            print(f"{job.name:<15} {trial.turns} turns {trial.seconds:6.1f} s  {verdict}", flush=True)
            if options.transcripts:
                show_transcript(trial)
    passed, seconds = sum(not trial.fault for trial in trials), sum(trial.seconds for trial in trials)
    print(f"{options.model} passed {passed} of {len(trials)} in {seconds:.0f} s")


if __name__ == "__main__":
    try:
        main()
    except anvil.AnvilError as error:  # A wrong key or a dead server says nothing of the model: no score.
        sys.exit(str(error))
