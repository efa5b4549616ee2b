"""`phases`: tenants that take turns on one device."""
