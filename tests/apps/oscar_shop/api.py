"""The shop's partners, through DRF."""

from oscar.apps.partner.models import Partner
from rest_framework import pagination, permissions, routers, serializers, viewsets


class PartnerSerializer(serializers.ModelSerializer):
    class Meta:
        model = Partner
        fields = ["url", "name", "users"]


class PartnerPagination(pagination.PageNumberPagination):
    page_size = 10


class PartnerViewSet(viewsets.ModelViewSet):
    queryset = Partner.objects.all()
    serializer_class = PartnerSerializer
    permission_classes = [permissions.IsAdminUser]
    pagination_class = PartnerPagination


router = routers.DefaultRouter()
router.register("partners", PartnerViewSet)
