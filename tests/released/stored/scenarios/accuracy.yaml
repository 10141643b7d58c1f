study: accuracy
