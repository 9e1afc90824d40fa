"""The published figures that a study's report shows for context.

Shin and Schoenauer Sebag (2022), on private Twitter data with BERT: test ROC AUC, then PR AUC.
"""

from marginal_abuse.reports.study_tables import Table

CITATION = (
    "Shin and Schoenauer Sebag, “Can we get smarter than majority vote? Efficient use of "
    "individual rater's labels for content moderation”, ENLSP workshop, NeurIPS 2022"
)
_AUCS = ["#ROC AUC", "#PR AUC"]
TABLES = (
    Table(
        "Each method's best run (the paper's Table 1)",
        ["Method", *_AUCS],
        [
            ["Majority vote", "0.9829", "0.6854"],
            ["Snorkel", "0.9803", "0.6750"],
            ["FlyingSquid", "0.9791", "0.6597"],
            ["Dawid-Skene", "0.9792", "0.6861"],
            ["Multi-label", "0.9845", "0.6818"],
            ["Multi-task", "0.9836", "0.6756"],
        ],
    ),
    Table(
        "Mean (standard deviation) over three runs (Table 4)",
        ["Method", *_AUCS],
        [
            ["Majority vote", "0.9824 (0.0014)", "0.6889 (0.0048)"],
            ["Snorkel", "0.9798 (0.0008)*", "0.6751 (0.0033)*"],
            ["FlyingSquid", "0.9803 (0.0015)", "0.6580 (0.0021)*"],
            ["Dawid-Skene", "0.9793 (0.0006)*", "0.6894 (0.0053)"],
            ["Multi-label", "0.9840 (0.0011)", "0.6826 (0.0097)"],
            ["Multi-task", "0.9850 (0.0010)", "0.6825 (0.0036)"],
        ],
    ),
    Table(
        "Learning yes or no (hard), or a probability (soft) (Table 2)",
        ["Method", "Targets", *_AUCS],
        [
            ["Majority vote", "Hard", "0.9829", "0.6811"],
            ["Majority vote", "Soft", "0.9836", "0.6832"],
            ["Snorkel", "Hard", "0.9768", "0.6491"],
            ["Snorkel", "Soft", "0.9793", "0.6653"],
            ["FlyingSquid", "Hard", "0.9826", "0.6645"],
            ["FlyingSquid", "Soft", "0.9817", "0.6713"],
            ["Dawid-Skene", "Hard", "0.9799", "0.6825"],
            ["Dawid-Skene", "Soft", "0.9779", "0.6837"],
        ],
    ),
    Table(
        "Ways to combine the predictions for each rater (Table 5)",
        ["Method", "Pooling", *_AUCS],
        [
            ["Majority vote", "–", "0.9829", "0.6811"],
            ["Multi-label", "Vote", "0.9845", "0.7025"],
            ["Multi-label", "Two-step", "0.9808", "0.6811"],
            ["Multi-label", "Double loss", "0.962", "0.6848"],
            ["Multi-label", "Label model", "0.9351", "0.4597"],
            ["Multi-task", "Vote", "0.9836", "0.6849"],
            ["Multi-task", "Two-step", "0.9828", "0.6755"],
            ["Multi-task", "Double loss", "0.9818", "0.6727"],
            ["Multi-task", "Label model", "0.9350", "0.4602"],
        ],
    ),
)
