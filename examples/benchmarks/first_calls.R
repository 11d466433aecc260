# mgcv's side of first_calls.py: Rscript first_calls.R TABLE.csv MODELS.json. Prints one JSON value.
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(mgcv))
data <- read.csv(arguments[1])
data$g <- factor(data$g)
fitted <- apply(jsonlite::fromJSON(arguments[2]), 1, simplify = FALSE, function(model) {
  text <- sub("(1|g)", 's(g, bs="re")', gsub("k=", 'bs="cr", k=', model[2]), fixed = TRUE)
  family <- switch(model[1],
    gaussian = gaussian(), bernoulli = binomial(), poisson = poisson(), negative_binomial = nb()
  )
  fit <- gam(as.formula(text), family, data, method = "REML")
  summary(fit)
  unname(lapply(predict(fit, head(data, 20), se.fit = TRUE), as.vector))
})
cat(jsonlite::toJSON(fitted, digits = NA), "\n")
