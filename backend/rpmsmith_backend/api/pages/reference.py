"""The API's reference, rendered from its OpenAPI document."""

from collections import defaultdict
from typing import Any

from fastapi import APIRouter, Request, Response

from rpmsmith_backend.api.authentication import Reader
from rpmsmith_backend.api.pages.rendering import render_page

router = APIRouter()


@router.get("/api")
def show_reference_page(request: Request, _: Reader) -> Response:
    document, operations_by_tag = request.app.openapi(), defaultdict[str, list[dict[str, Any]]](list)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            tag = operation.get("tags", ["other"])[0]
            operations_by_tag[tag].append({**operation, "method": method.upper(), "path": path})
    schemas = document["components"]["schemas"]
    return render_page(request, "reference.html", operations_by_tag=operations_by_tag, schemas=schemas)
