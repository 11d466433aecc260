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
if (task == "lmer") { # The CSV only names the columns, which are too many to go through text.
  path <- file.path(dirname(arguments[2]), "columns.bin")
  values <- readBin(path, "double", file.size(path) / 8)
  data <- setNames(as.data.frame(matrix(values, ncol = ncol(data))), names(data))
  rm(values)
}
text <- gsub("k=", 'bs="cr", k=', arguments[3])
formula <- as.formula(sub("(1|g)", 's(g, bs="re")', text, fixed = TRUE))
family <- switch(arguments[4], gaussian = gaussian(), bernoulli = binomial(), poisson = poisson())
if (!is.null(data$g)) data$g <- factor(data$g)

peak <- function() {
  1024 * as.numeric(gsub("\\D", "", grep("VmHWM", readLines("/proc/self/status"), value = TRUE)))
}
timed <- function(work) {
  start <- Sys.time()
  result <- work()
  list(seconds = as.numeric(Sys.time() - start, units = "secs"), result = result)
}
measure <- function(name, work, repeats, answer = function(fit) unname(head(fitted(fit), 200))) {
  gc()
  cat("5", file = "/proc/self/clear_refs")
  before <- peak()
  first <- timed(work)
  memory <- peak() - before
  second <- if (repeats) median(replicate(repeats, timed(work)$seconds)) else first$seconds
  list(name = name, first = first$seconds, second = second, memory = memory, answer = answer(first$result))
}

results <- switch(task,
  map = {
    fitters <- list("bam(discrete=TRUE)" = function() bam(formula, family, data, discrete = TRUE))
    if (nrow(data) < 1e5) fitters$`gam(REML)` <- function() gam(formula, family, data, method = "REML")
    lapply(names(fitters), function(name) measure(name, fitters[[name]], 5))
  },
  family = { # Each answer is the linear predictor, less its mean.
    centred <- function(fit) as.vector(scale(head(predict(fit), 200), scale = FALSE))
    list(switch(arguments[4],
      ordinal = measure("`gam`, `ocat`", function() gam(formula, ocat(R = 5), data, method = "REML"), 2, centred),
      tweedie = measure("`bam`, `tw`", function() bam(formula, tw(), data, discrete = TRUE), 2, centred),
      cox = measure("`gam`, `cox.ph`", function() gam(formula, cox.ph(), data, weights = event), 2, centred),
      {
        suppressMessages(library(glmmTMB))
        measure("glmmTMB", function() glmmTMB(as.formula(text), data, nbinom2(), ~a), 1, centred)
      }
    ))
  },
  lmer = {
    suppressMessages(library(lme4))
    control <- lmerControl(calc.derivs = FALSE)
    list(measure("lme4", function() lmer(as.formula(text), data, control = control), 1))
  },
  predict = {
    fit <- gam(formula, data = data, method = "REML")
    row <- data[1, ]
    list(measure("mgcv", function() predict(fit, row, se.fit = TRUE), 300, function(x) x$fit[[1]]))
  },
  rstanarm = {
    suppressMessages(library(rstanarm))
    sampler <- if (grepl("s(", text, fixed = TRUE)) stan_gamm4 else function(...) stan_glm(..., QR = TRUE)
    work <- function() suppressWarnings(sampler(formula, data = data, cores = 2, refresh = 0, seed = 1))
    found <- measure("rstanarm", work, 0, identity)
    found$ess <- min(apply(as.array(found$answer), 3, rstan::ess_bulk))
    found$answer <- unname(fitted(found$answer))
    list(found)
  }
)
cat("\n", jsonlite::toJSON(results, auto_unbox = TRUE, digits = NA), "\n")
