"""One Gauss–Newton step for a season's noise, in the state, the measurements or the draws."""
