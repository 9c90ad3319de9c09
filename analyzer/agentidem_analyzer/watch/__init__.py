"""`watch`: a state that reads its input again and again, and alerts on each new finding."""
