"""The review server: the report's page, served on loopback with editing switched on."""
