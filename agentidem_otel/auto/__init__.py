"""What `opentelemetry-instrument` switches on in an app that has no line of ours."""
