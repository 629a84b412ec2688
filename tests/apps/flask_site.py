"""A Flask site with Flask-SQLAlchemy and Flask-Login."""

import flask_login
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

db = SQLAlchemy()


class User(db.Model, flask_login.UserMixin):
    __tablename__ = "flask_user"
    id = db.Column(db.Integer, primary_key=True)
    name = db.Column(db.String(40))
    _balance = db.Column(db.Integer)
    orders = db.relationship("Order", back_populates="user")


class Order(db.Model):
    __tablename__ = "flask_order"
    id = db.Column(db.Integer, primary_key=True)
    total = db.Column(db.Integer)
    user_id = db.Column(db.ForeignKey("flask_user.id"))
    user = db.relationship(User, back_populates="orders")


def create_app(url, **engine_options):
    """Create the application, with one user who has one order."""
    app = Flask(__name__)
    app.config.update(
        SQLALCHEMY_DATABASE_URI=url, SQLALCHEMY_ENGINE_OPTIONS=engine_options, SECRET_KEY="test"
    )
    db.init_app(app)
    flask_login.LoginManager(app).user_loader(lambda key: db.session.get(User, int(key)))
    with app.app_context():
        db.drop_all()
        db.create_all()
        db.session.add(User(name="ann", orders=[Order(total=10)]))
        db.session.commit()

    @app.get("/login")
    def login():
        flask_login.login_user(db.session.get(User, 1))
        return ""

    return app
