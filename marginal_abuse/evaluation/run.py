# SHIM
from marginal_abuse.runs import RunFolder


def get_evaluation(run, weights=None):  # SHIM: use shipping.run_predictions.current_evaluation
    from marginal_abuse.shipping.run_predictions import current_evaluation

    return current_evaluation(RunFolder.of(run)).to_json()


def evaluate_run(run, target=None, **options):  # SHIM: use shipping.evaluate
    from marginal_abuse.shipping.run_predictions import RunPredictions

    return RunPredictions.load(RunFolder.of(run)).as_shipped().assess(target, **options).to_json()
