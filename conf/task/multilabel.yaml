# Independent yes-or-no targets; accuracy per label, macro F1 and AUROC.
name: multilabel
