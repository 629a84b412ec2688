"""A django-oscar shop, whose servers are named by the `SHOP_` environment variables."""
