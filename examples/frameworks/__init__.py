"""One short agent for each framework. Scripted models stand in, so none needs a key."""
