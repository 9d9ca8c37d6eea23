"""Methods across environments, with the statistics of Agarwal et al. (2021)."""
