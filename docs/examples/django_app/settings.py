# Run with: django-admin test --pythonpath . --settings settings
# The connection comes from PGHOST, PGUSER and the like.

SECRET_KEY = "example"
INSTALLED_APPS = ["shop"]
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "shop"}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
USE_TZ = True
