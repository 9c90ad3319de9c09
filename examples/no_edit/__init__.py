"""An app that is checked in production with no edit."""
