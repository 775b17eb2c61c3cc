"""Who gets a slot next, on which worker, and who is preempted for it."""
