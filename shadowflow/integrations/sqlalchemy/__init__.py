"""The integration for SQLAlchemy."""
