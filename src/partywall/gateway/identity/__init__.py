"""Find a request's tenant, from its key or its JWT."""
