"""Django's models of `schema.sql`."""

from uuid import uuid4

from django.db import models
from django.db.models.functions import Now


class Model(models.Model):
    id = models.AutoField(primary_key=True)

    class Meta:
        abstract = True


class Member(Model):
    card = models.CharField(unique=True)
    category = models.CharField(default="adult")
    fine = models.DecimalField(max_digits=6, decimal_places=2, default=0)
    alerts = models.JSONField(null=True)

    class Meta:
        db_table = "member"


class Book(Model):
    isbn = models.CharField(unique=True)
    title = models.CharField()
    loan_count = models.IntegerField(default=0)

    class Meta:
        db_table = "book"


class Volume(Model):
    book = models.ForeignKey(Book, models.CASCADE)
    number = models.IntegerField()
    branch = models.CharField(default="central")
    status = models.CharField(default="shelved")

    class Meta:
        db_table = "volume"


class Loan(Model):
    member = models.ForeignKey(Member, models.CASCADE)
    volume = models.ForeignKey(Volume, models.CASCADE)
    due_on = models.DateField()
    renewal_count = models.IntegerField(default=0)
    is_returned = models.BooleanField(default=False)

    class Meta:
        db_table = "loan"


class Hold(Model):
    id = models.UUIDField(primary_key=True, default=uuid4)
    member = models.ForeignKey(Member, models.CASCADE)
    book = models.ForeignKey(Book, models.CASCADE)

    class Meta:
        db_table = "hold"


class Review(Model):
    book = models.ForeignKey(Book, models.CASCADE)
    rating = models.IntegerField()
    updated_at = models.DateTimeField(auto_now=True)

    class Meta:
        db_table = "review"


class Notice(Model):
    member = models.ForeignKey(Member, models.CASCADE)
    topic = models.CharField()
    created_at = models.DateTimeField(db_default=Now())

    class Meta:
        db_table = "notice"
