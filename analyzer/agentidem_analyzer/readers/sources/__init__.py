"""Where the bytes come from: files, object stores, Jaeger, or the SDK itself."""
