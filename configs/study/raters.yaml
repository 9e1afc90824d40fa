# The paper's Figure 1: train on the most active raters only. null keeps them all.
extends: methods
axes:
  data.top_raters: [null, 200, 150, 100, 50]
