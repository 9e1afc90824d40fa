# A simulated crowd and mild, invented texts. Nothing is downloaded.
# The paper's size is simulated:n_items=380000,n_raters=248,prevalence=0.093
data:
  source:
    path: simulated
