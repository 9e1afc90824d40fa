"""What a study shows: its plan, its state and its results."""

from collections import Counter, defaultdict

from marginal_abuse.errors import UserError
from marginal_abuse.files import write_json
from marginal_abuse.reports.study import print_summary, write_reports
from marginal_abuse.reports.terminal import print_table, print_text
from marginal_abuse.study.plan import Plan
from marginal_abuse.study.results import Results
from marginal_abuse.study.store import Store
from marginal_abuse.study.summary import run_table, summarise
from marginal_abuse.tables import write_table

_STATES = ("finished", "running", "interrupted", "waiting", "failed")


def show_plan(plan: Plan, store: Store) -> None:
    """Print what a study would train. Writes nothing."""
    study, rows = plan.study, []
    new: set[str] = set()
    for cell in plan.cells:
        for method in study.methods:
            keys = {run.key for run in plan.runs(cell, method, {})}
            finished = {key for key in keys if store.run(key).finished}
            counts = [study.trials] if study.trials else [len(finished), len(keys - finished - new)]
            rows.append([cell.label, method.name, len(keys), *counts])
            new |= keys - finished
    header = ["Trials"] if study.trials else ["Finished", "To train"]
    print_table(f"Plan of {study.name}", ["Data", "Method", "Runs", *header], rows)
    if study.trials:
        most = len(rows) * (study.trials + len(study.seeds))
        print_text(f"At most {most:,} runs to train, searching {', '.join(study.space)}.")
    else:
        print_text(f"{len(new):,} runs to train. Runs with the same settings are trained once.")
    print_text(f"Seeds {', '.join(map(str, study.seeds))}. Results would go to {store.root}.")


def show_status(store: Store) -> None:
    """Print the state of each study that was started in a folder. Reads no data and no config."""
    if not (plans := store.plans()):
        print_text(f"No study has been started in {store.root}.")
    for plan in plans:
        counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        problems = []
        try:
            for run in plan["runs"]:
                folder = store.run(run["key"])
                counts[run["cell"], run["method"]][folder.state()] += 1
                if folder.error is not None:
                    problems.append(f"Failed: {run['label']}: {folder.error} (see {folder.log})")
            finished = sum(count["finished"] for count in counts.values())
            title = f"{plan['name']}: {finished:,} of {plan['total']:,} runs finished"
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"A plan.json in {store.root} is damaged ({error!r}).") from error
        rows = [[*pair, *(count[state] for state in _STATES)] for pair, count in counts.items()]
        print_table(title, ["Data", "Method", *map(str.capitalize, _STATES)], rows)
        for problem in problems:
            print_text(problem)


def publish(results: Results, command: str) -> None:
    """Write the results, under the study's name and at the folder's top, and print them."""
    store, summary = results.store, summarise(results, command)
    for found in summary["data_sets"]:
        if (best := found["best_run"]) and best["has_checkpoint"]:
            store.run(best["run"].removeprefix("runs/")).keep()
    folders = [store.results(results.study.name), store.root]
    for folder in folders:
        write_table(run_table(results.runs, results), folder / "results.csv")
        write_json(folder / "summary.json", summary)
        if results.trials:
            write_table(run_table(results.trials, results), folder / "trials.csv")
        else:
            (folder / "trials.csv").unlink(missing_ok=True)  # an earlier study's
    write_reports(summary, store.root, folders)
    print_summary(summary, store.root)
