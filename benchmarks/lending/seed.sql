INSERT INTO member (card, category, fine, alerts) VALUES
    ('C-100', 'adult', 2.50, '{"email": true, "sms": false}'),
    ('C-200', 'child', 0.75, '{"email": false}'),
    ('C-300', 'adult', 0, NULL),
    ('C-400', 'expired', 6, NULL);
INSERT INTO book (isbn, title, loan_count) VALUES
    ('111', 'Emma', 12), ('222', 'Dracula', 7), ('333', 'Ulysses', 0);
INSERT INTO volume (book_id, number, branch, status) VALUES
    (1, 1, 'central', 'lent'), (1, 2, 'harbour', 'shelved'), (1, 3, 'central', 'shelved'),
    (2, 1, 'harbour', 'lent'), (2, 2, 'central', 'lent'), (3, 1, 'harbour', 'damaged');
INSERT INTO loan (member_id, volume_id, due_on, renewal_count, is_returned) VALUES
    (1, 1, '2020-03-01', 0, FALSE), (1, 4, '2020-03-10', 2, FALSE), (2, 5, '2020-03-20', 1, FALSE),
    (4, 6, '2020-01-15', 0, TRUE), (1, 2, '2020-02-01', 0, TRUE);
INSERT INTO hold VALUES
    ('00000000000000000000000000000001', 3, 2), ('00000000000000000000000000000002', 4, 1);
INSERT INTO review (book_id, rating, updated_at) VALUES
    (1, 4, '2020-01-05 10:00:00'), (1, 2, '2020-01-06 10:00:00'), (2, 5, '2020-01-07 10:00:00');
INSERT INTO notice (member_id, topic, created_at) VALUES (4, 'expiry', '2020-01-02 09:00:00');
