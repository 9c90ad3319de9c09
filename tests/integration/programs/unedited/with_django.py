import work
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path


def hook(request):
    if (how := request.GET.get("how")) == "stream":
        return StreamingHttpResponse(work.stream(request.body))
    work.start(how, request.body)
    return HttpResponse(str(len(request.body)))


urlpatterns = [path("hook", hook), path("health", lambda _request: HttpResponse("ok"))]
asgi, wsgi = get_asgi_application(), get_wsgi_application()
