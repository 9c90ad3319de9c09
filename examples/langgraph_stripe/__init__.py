"""A LangGraph agent with the real OpenAI and Stripe clients, against stand-ins on 127.0.0.1."""
