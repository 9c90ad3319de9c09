"""A refund agent, naive and fixed, and the payment service that it calls."""
