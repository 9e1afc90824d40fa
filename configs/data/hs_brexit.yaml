# HS-Brexit: 1,120 tweets, each labelled by the same six people in two groups
# (Akhtar, Basile and Patti, 2021). Released for the LeWiDi shared task, with no stated terms.
data:
  source:
    path: hs_brexit
