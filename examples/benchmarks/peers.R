# R's side of the benchmark: Rscript peers.R TASK DATA.csv "FORMULA" FAMILY. Prints one JSON value.
arguments <- commandArgs(trailingOnly = TRUE)
task <- arguments[1]
if (task == "mcycle") {
  write.csv(MASS::mcycle, arguments[2], row.names = FALSE)
  cat("null\n")
  quit()
}
suppressMessages(library(mgcv))
data <- read.csv(arguments[2])
text <- gsub("k=", 'bs="cr", k=', arguments[3])
formula <- as.formula(sub("(1|g)", 's(g, bs="re")', text, fixed = TRUE))
family <- switch(arguments[4], gaussian = gaussian(), bernoulli = binomial(), poisson = poisson())
if (!is.null(data$g)) data$g <- factor(data$g)

seconds <- function(work) {
  start <- Sys.time()
  work()
  as.numeric(Sys.time() - start, units = "secs")
}
typical <- function(work, repeats) median(replicate(repeats, seconds(work)))

result <- switch(task,
  map = {
    fitters <- list("bam(discrete=TRUE)" = function() bam(formula, family, data, discrete = TRUE))
    if (nrow(data) < 1e5) fitters$`gam(REML)` <- function() gam(formula, family, data, method = "REML")
    lapply(names(fitters), function(name) {
      fit <- fitters[[name]]()
      list(name = name, second = typical(fitters[[name]], 5), fitted = head(fitted(fit), 200))
    })
  },
  predict = {
    fit <- gam(formula, data = data, method = "REML")
    row <- data[1, ]
    typical(function() predict(fit, row, se.fit = TRUE), 300)
  },
  rstanarm = {
    suppressMessages(library(rstanarm))
    sampler <- if (grepl("s(", text, fixed = TRUE)) stan_gamm4 else function(...) stan_glm(..., QR = TRUE)
    start <- Sys.time()
    fit <- suppressWarnings(sampler(formula, data = data, cores = 2, refresh = 0, seed = 1))
    elapsed <- as.numeric(Sys.time() - start, units = "secs")
    list(name = "rstanarm", first = elapsed, second = elapsed, ess = min(apply(as.array(fit), 3, rstan::ess_bulk)))
  }
)
cat("\n", jsonlite::toJSON(result, auto_unbox = TRUE, digits = NA), "\n")
