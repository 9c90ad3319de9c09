"""Eight ways for a run to end, and what its evidence can prove about each."""
