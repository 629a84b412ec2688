"""Request sequences for the Oscar shop's views other than the checkout."""

import re

from apps.oscar_helpers import ADDRESS

PASSWORD = {"password1": "a long secret", "password2": "a long secret"}


def get_pages(client, *paths):
    for path in paths:
        client.get(path)


def visit_catalogue(client):
    get_pages(client, "/", "/catalogue/", "/catalogue/category/fiction_1/", "/search/?q=atlas")
    get_pages(client, "/catalogue/bestiary_2/", "/catalogue/ranges/everything/", "/offers/")
    get_pages(client, "/offers/site-offer/", "/catalogue/bestiary_2/reviews/")
    review = {"title": "Good", "score": 5, "body": "Yes", "name": "A", "email": "a@example.com"}
    client.post("/catalogue/bestiary_2/reviews/add/", review)
    client.post("/i18n/setlang/", {"language": "de"})
    client.get("/catalogue/bestiary_2/")


def visit_basket(client):
    client.get("/catalogue/cookbook_3/")
    client.fill_basket(3)
    for code in "TEN", "WRONG":
        client.post("/basket/vouchers/add/", {"code": code})
        page = client.get("/basket/").text
    line = re.search(r'name="form-0-id" value="(\d+)"', page)[1]
    form = {"form-TOTAL_FORMS": 1, "form-INITIAL_FORMS": 1, "form-0-id": line}
    client.post("/basket/", {**form, "form-0-quantity": 3})
    ajax = {"headers": {"X-Requested-With": "XMLHttpRequest"}, "status": (200,)}
    client.post("/basket/", {**form, "form-0-quantity": 4}, **ajax)
    client.log_in("shopper")  # merges the baskets
    get_pages(client, "/basket/", "/checkout/", "/checkout/shipping-address/")
    client.check_out()
    client.get("/checkout/thank-you/")


def visit_account(client):
    client.get("/accounts/register/")
    client.post("/accounts/register/", {"email": "wrong"}, status=(200,))
    client.post("/accounts/register/", {"email": "new@example.com", **PASSWORD})
    get_pages(client, *(f"/accounts/{page}/" for page in ("profile", "orders", "emails", "alerts")))
    client.post("/accounts/addresses/add/", ADDRESS)
    client.post("/accounts/profile/edit/", {"email": "new@example.com", "first_name": "New"})
    client.post("/accounts/wishlists/add/1/")
    get_pages(
        client, "/accounts/addresses/", "/accounts/wishlists/", "/accounts/notifications/inbox/"
    )
    new_password = {"new_password1": "another secret", "new_password2": "another secret"}
    client.post("/accounts/change-password/", {"old_password": "a long secret", **new_password})
    client.post("/accounts/logout/")
    client.get("/password-reset/")
    client.post("/password-reset/", {"email": "new@example.com"})


def visit_dashboard(client):
    client.log_in("staff").fill_basket()
    client.check_out()
    number = re.search(r"/dashboard/orders/(\d+)/", client.get("/dashboard/orders/").text)[1]
    pages = "catalogue catalogue/products/1 catalogue/categories catalogue/product-types users"
    pages += " users/1 offers offers/1 vouchers ranges reports partners reviews pages"
    get_pages(client, "/dashboard/", *(f"/dashboard/{page}/" for page in pages.split()))
    client.get(f"/dashboard/orders/{number}/")
    change = {"order_action": "change_order_status", "new_status": "Shipped"}
    client.post(f"/dashboard/orders/{number}/", change)
    client.post("/dashboard/partners/create/", {"name": "Second"})
    client.get("/dashboard/orders/?order_number=&response_format=csv")
    client.get("/dashboard/reports/?report_type=order_report")


def visit_admin(client):
    client.get("/admin/login/")
    client.post("/admin/login/", {"username": "staff", "password": "secret"})
    get_pages(
        client, "/admin/", "/admin/auth/", "/admin/auth/user/?q=s", "/admin/auth/user/1/change/"
    )
    get_pages(client, "/admin/catalogue/product/", "/admin/catalogue/product/1/change/")
    client.post("/admin/auth/group/add/", {"name": "Editors", "permissions": [1, 2]})
    client.post("/admin/auth/group/add/", {"name": "Editors"}, status=(200,))
    client.post("/admin/auth/group/1/change/", {"name": "Writers", "permissions": [2, 3]})
    client.post("/admin/auth/user/add/", {"username": "clerk", **PASSWORD})
    get_pages(
        client, "/admin/auth/group/1/history/", "/admin/auth/group/1/delete/", "/admin/jsi18n/"
    )
    client.post("/admin/auth/group/1/delete/", {"post": "yes"})
    client.post("/admin/logout/", status=(200,))


def visit_api(client):
    client.get("/api/partners/", status=(403,))
    client.log_in("staff")
    url = client.send_request("POST", "/api/partners/", json={"name": "Third"}).json()["url"]
    path = url[url.index("/api/") :]
    get_pages(client, "/api/", "/api/partners/", path, f"{path}?format=api")
    client.send_request("PATCH", path, json={"name": "Fourth"})
    client.send_request("PUT", path, files={"name": (None, "Fifth")})
    client.send_request("PUT", path, json={"name": "x" * 999}, status=(400,))
    client.send_request("OPTIONS", path)
    client.send_request("DELETE", path)


SCENARIOS = visit_catalogue, visit_basket, visit_account, visit_dashboard, visit_admin, visit_api
