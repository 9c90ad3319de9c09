ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "with_django"
SECRET_KEY = "placeholder"
