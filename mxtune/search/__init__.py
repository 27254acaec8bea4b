"""What to launch next, and the candidate: the space, the surrogate and premap sizing."""
