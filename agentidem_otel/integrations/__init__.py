"""One hook for each framework, for tools that cannot take `@write`. Import the one you need."""
