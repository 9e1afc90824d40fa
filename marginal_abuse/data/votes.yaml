# Why a row gave no vote: the reason that audit.json counts, and what follows "Skipped 3 rows".
# Any other reason is a labelling tool's own status.
no rater id: with no rater id
no item id: with no item id
no label: with no label
not rated: that nobody rated
in a totals row: of totals or means
skipped label: with a label that --skip names
repeated vote: where a rater answered the same item again
tied repeats: where a rater gave one item different answers equally often
replaced by the rater's later answer: that the rater's later answer replaces
