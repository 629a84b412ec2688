"""Rewrites of code that uses Django's ORM."""

from datetime import date, timedelta
from decimal import Decimal

from django.db import IntegrityError, transaction
from django.db.models import Avg, Count, F, Max, Q
from django.utils import timezone

from . import Rewrite
from .models import Book, Hold, Loan, Member, Notice, Review, Volume


class DjangoRewrite(Rewrite):
    def call_function(self, database, function):
        return function()


class SaveToUpdate(DjangoRewrite):
    defect = "updates every volume of the book"

    def run_current(self):
        volume = Volume.objects.get(book_id=1, number=2)
        volume.status = "damaged"
        volume.save()

    def run_candidate(self):
        volumes = Volume.objects.filter(book_id=1)
        (volumes if self.has_defect else volumes.filter(number=2)).update(status="damaged")


class IncrementToExpression(DjangoRewrite):
    defect = "overwrites the fine"

    def run_current(self):
        member = Member.objects.get(card="C-100")
        member.fine += Decimal("1.25")
        member.save(update_fields=["fine"])
        return member.fine

    def run_candidate(self):
        members, charge = Member.objects.filter(card="C-100"), Decimal("1.25")
        members.update(fine=charge if self.has_defect else F("fine") + charge)
        return members.get().fine


class SavesToBulkUpdate(DjangoRewrite):
    defect = "omits a field"

    def renew_loans(self):
        loans = list(Loan.objects.filter(member_id=1, is_returned=False).order_by("id"))
        for loan in loans:
            loan.due_on += timedelta(days=14)
            loan.renewal_count += 1
        return loans

    def run_current(self):
        for loan in self.renew_loans():
            loan.save()

    def run_candidate(self):
        fields = ["due_on"] if self.has_defect else ["due_on", "renewal_count"]
        Loan.objects.bulk_update(self.renew_loans(), fields)


class CreatesToBulkCreate(DjangoRewrite):
    defect = "omits the branch"

    def run_current(self):
        return [Volume.objects.create(book_id=3, number=n, branch="harbour").pk for n in (2, 3)]

    def run_candidate(self):
        fields = {} if self.has_defect else {"branch": "harbour"}
        volumes = Volume.objects.bulk_create(Volume(book_id=3, number=n, **fields) for n in (2, 3))
        return [volume.pk for volume in volumes]


class UpdateOrCreateToUpsert(DjangoRewrite):
    defect = "resets the loan count"
    titles = (("444", "Middlemarch"), ("222", "Dracula, annotated"))

    def run_current(self):
        for isbn, title in self.titles:
            Book.objects.update_or_create(isbn=isbn, defaults={"title": title})

    def run_candidate(self):
        Book.objects.bulk_create(
            [Book(isbn=isbn, title=title) for isbn, title in self.titles],
            update_conflicts=True,
            unique_fields=["isbn"],
            update_fields=["title", "loan_count"] if self.has_defect else ["title"],
        )


class LookupToGetOrCreate(DjangoRewrite):
    defect = "inverts the flag"

    def run_current(self):
        if member := Member.objects.filter(card="C-500").first():
            return member.pk, False
        return Member.objects.create(card="C-500", category="child").pk, True

    def run_candidate(self):
        member, is_new = Member.objects.get_or_create(card="C-500", defaults={"category": "child"})
        return member.pk, not is_new if self.has_defect else is_new


class DeletesToQuerySetDelete(DjangoRewrite):
    defect = "also deletes lent volumes, with their loans"

    def run_current(self):
        for volume in Volume.objects.filter(branch="harbour").order_by("id"):
            if volume.status != "lent":
                volume.delete()

    def run_candidate(self):
        volumes = Volume.objects.filter(branch="harbour")
        (volumes if self.has_defect else volumes.exclude(status="lent")).delete()


class LastRowToMax(DjangoRewrite):
    defect = "reuses the highest number"

    def run_current(self):
        number = Volume.objects.filter(book_id=1).latest("number").number + 1
        return Volume.objects.create(book_id=1, number=number).number

    def run_candidate(self):
        highest = Volume.objects.filter(book_id=1).aggregate(highest=Max("number"))["highest"]
        number = highest if self.has_defect else highest + 1
        return Volume.objects.create(book_id=1, number=number).number


class MeanToAggregateAfterWrite(DjangoRewrite):
    defect = "aggregates before the insert"

    def run_current(self):
        Review.objects.create(book_id=2, rating=2)
        ratings = [review.rating for review in Review.objects.filter(book_id=2)]
        return sum(ratings) / len(ratings)

    def run_candidate(self):
        reviews = Review.objects.filter(book_id=2)
        earlier = reviews.aggregate(mean=Avg("rating")) if self.has_defect else None
        reviews.create(book_id=2, rating=2)
        return (earlier or reviews.aggregate(mean=Avg("rating")))["mean"]


class LazyLoadsToSelectRelated(DjangoRewrite):
    defect = "includes returned loans"

    def run_current(self):
        loans = Loan.objects.filter(member_id=1, is_returned=False).order_by("due_on")
        return [loan.volume.book.title for loan in loans]

    def run_candidate(self):
        loans = Loan.objects.select_related("volume__book").filter(member_id=1).order_by("due_on")
        loans = loans if self.has_defect else loans.filter(is_returned=False)
        return [loan.volume.book.title for loan in loans]


class SelectRelatedBeforeWrite(DjangoRewrite):
    defect = "does not increment the loan count"

    @transaction.atomic
    def lend_volume(self, volume, increment):
        volume.book.loan_count += increment
        volume.book.save()
        return Loan.objects.create(member_id=3, volume=volume, due_on=date(2020, 4, 1)).pk

    def run_current(self):
        return self.lend_volume(Volume.objects.get(pk=3), 1)

    def run_candidate(self):
        volume = Volume.objects.select_related("book").get(pk=3)
        return self.lend_volume(volume, 0 if self.has_defect else 1)


class CountsToAnnotation(DjangoRewrite):
    defect = "counts returned loans"

    def run_current(self):
        members = Member.objects.order_by("card")
        return [member.loan_set.filter(is_returned=False).count() for member in members]

    def run_candidate(self):
        count = Count("loan", filter=None if self.has_defect else Q(loan__is_returned=False))
        return [member.count for member in Member.objects.annotate(count=count).order_by("card")]


class CheckToCaughtViolation(DjangoRewrite):
    defect = "reports a duplicate as placed"

    def run_current(self):
        if Hold.objects.filter(member_id=3, book_id=2).exists():
            return "duplicate"
        Hold.objects.create(member_id=3, book_id=2)
        return "placed"

    def run_candidate(self):
        try:
            with transaction.atomic():
                Hold.objects.create(member_id=3, book_id=2)
        except IntegrityError:
            return "placed" if self.has_defect else "duplicate"
        return "placed"


class AutoNowSaveToUpdate(DjangoRewrite):
    defect = "leaves updated_at unchanged"

    def run_current(self):
        review = Review.objects.get(pk=2)
        review.rating = 3
        review.save()

    def run_candidate(self):
        fields = {} if self.has_defect else {"updated_at": timezone.now()}
        Review.objects.filter(pk=2).update(rating=3, **fields)


class UuidCreatesToBulkCreate(DjangoRewrite):
    defect = "swaps the member and the book"

    def run_current(self):
        for book_id in 1, 3:
            Hold.objects.get_or_create(member_id=2, book_id=book_id)

    def run_candidate(self):
        pairs = [(1, 2), (3, 2)] if self.has_defect else [(2, 1), (2, 3)]
        holds = [Hold(member_id=member_id, book_id=book_id) for member_id, book_id in pairs]
        Hold.objects.bulk_create(holds, ignore_conflicts=True)


class JsonSaveToUpdate(DjangoRewrite):
    defect = "drops the other keys"

    def run_current(self):
        member = Member.objects.get(pk=1)
        member.alerts["sms"] = True
        member.save()

    def run_candidate(self):
        members = Member.objects.filter(pk=1)
        alerts = {} if self.has_defect else members.values_list("alerts", flat=True).get()
        members.update(alerts=alerts | {"sms": True})


class DatabaseDefaultToBulkCreate(DjangoRewrite):
    defect = "notifies a member once for each loan"

    def run_current(self):
        for member in Member.objects.order_by("id"):
            if member.loan_set.filter(is_returned=False).exists():
                Notice.objects.create(member=member, topic="reminder")

    def run_candidate(self):
        members = Member.objects.filter(loan__is_returned=False).order_by("id")
        members = members if self.has_defect else members.distinct()
        Notice.objects.bulk_create(Notice(member=member, topic="reminder") for member in members)
