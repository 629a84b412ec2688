"""The integration for Django and DRF."""
