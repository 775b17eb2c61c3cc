"""What all HTTP routes share: dependencies, request bodies and error responses."""
