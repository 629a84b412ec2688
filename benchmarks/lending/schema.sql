CREATE TABLE member (
    id {serial} PRIMARY KEY,
    card varchar(10) NOT NULL UNIQUE,
    category varchar(10) NOT NULL DEFAULT 'adult',
    fine numeric(6, 2) NOT NULL DEFAULT 0 CHECK (fine >= 0),
    alerts {json}
);
CREATE TABLE book (
    id {serial} PRIMARY KEY,
    isbn varchar(13) NOT NULL UNIQUE,
    title varchar(60) NOT NULL,
    loan_count integer NOT NULL DEFAULT 0
);
CREATE TABLE volume (
    id {serial} PRIMARY KEY,
    book_id integer NOT NULL REFERENCES book ON DELETE CASCADE,
    number integer NOT NULL,
    branch varchar(10) NOT NULL DEFAULT 'central',
    status varchar(10) NOT NULL DEFAULT 'shelved'
);
CREATE TABLE loan (
    id {serial} PRIMARY KEY,
    member_id integer NOT NULL REFERENCES member ON DELETE CASCADE,
    volume_id integer NOT NULL REFERENCES volume ON DELETE CASCADE,
    due_on date NOT NULL,
    renewal_count integer NOT NULL DEFAULT 0,
    is_returned boolean NOT NULL DEFAULT FALSE
);
CREATE TABLE hold (
    id {uuid} PRIMARY KEY,
    member_id integer NOT NULL REFERENCES member ON DELETE CASCADE,
    book_id integer NOT NULL REFERENCES book ON DELETE CASCADE,
    UNIQUE (member_id, book_id)
);
CREATE TABLE review (
    id {serial} PRIMARY KEY,
    book_id integer NOT NULL REFERENCES book ON DELETE CASCADE,
    rating integer NOT NULL CHECK (rating BETWEEN 1 AND 5),
    updated_at {timestamp} NOT NULL
);
CREATE TABLE notice (
    id {serial} PRIMARY KEY,
    member_id integer NOT NULL REFERENCES member ON DELETE CASCADE,
    topic varchar(20) NOT NULL,
    created_at {timestamp} NOT NULL DEFAULT {now}
);
CREATE VIEW availability AS
SELECT book_id, count(*) AS shelved_count FROM volume WHERE status = 'shelved' GROUP BY book_id;
